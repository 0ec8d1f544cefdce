/* Stands in for libcuda, for recording_driver.py. It hands each launch to a callback and runs nothing. */
#include <stdint.h>
#include <string.h>

void (*on_launch)(const unsigned *grid_and_block, void *stream, void **params, int is_dependent);

typedef struct { int id, padding, value[16]; } Attribute;
typedef struct { unsigned grid_and_block[6], shared; void *stream; Attribute *attributes; unsigned count; } LaunchConfig;
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

int cuLaunchKernelEx(const LaunchConfig *config, void *function, void **params, void **extra) {
    int is_dependent = 0;
    for (unsigned i = 0; i < config->count; i++)
        if (config->attributes[i].id == PROGRAMMATIC_STREAM_SERIALIZATION) is_dependent = config->attributes[i].value[0];
    on_launch(config->grid_and_block, config->stream, params, is_dependent);
    return 0;
}

/* The map records the address that it describes. */
int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, void *address) {
    memcpy(map, &address, sizeof address);
    return 0;
}

int cuCtxGetCurrent(void **context) { *context = context; return 0; }
int cuModuleLoadData(void **module) { *module = module; return 0; }
int cuModuleGetFunction(void **function) { *function = function; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 227 * 1024; return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuDeviceGet(void) { return 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuFuncSetCacheConfig(void) { return 0; }
int cuModuleUnload(void) { return 0; }

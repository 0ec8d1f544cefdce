from gpuq.plans import tables

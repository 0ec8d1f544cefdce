generation = 0


def lookup(gpu, key):
    return []

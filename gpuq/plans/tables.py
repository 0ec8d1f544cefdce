generation = 0

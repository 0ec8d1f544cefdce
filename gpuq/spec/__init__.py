"""One frozen record per op. It validates a call, and gives the result's shape, operations and bytes."""

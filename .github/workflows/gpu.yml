name: GPU

# No pull request starts this: only those with write access can push or dispatch. See docs/commands.md.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# Timings need the card to themselves.
concurrency:
  group: gpu

jobs:
  gpu:
    # Set the repository variable GPU_RUNNER to true once there is a runner, or jobs would wait for one.
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 150
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make test-gpu
      - run: make sanitize
      - name: Time gpuq beside its peers
        run: .venv/bin/gpuq bench --budget 1500 --json bench.json --plot bench.png >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: bench
          path: bench.*
      - name: Fetch the results of this runner's last good run
        uses: actions/cache@v4
        with:
          path: last-good.json
          key: bench-${{ runner.name }}-${{ github.run_id }}
          restore-keys: bench-${{ runner.name }}-
      - name: Fail if a ratio to a peer has dropped
        run: |
          if [[ -f last-good.json ]]; then
            .venv/bin/gpuq bench --compare last-good.json bench.json >> "$GITHUB_STEP_SUMMARY"
          fi
          cp bench.json last-good.json

# A GitHub Actions workflow. Save it as .github/workflows/checkpoint.yml.
# It expects a clone of layerlag as a submodule at third_party/layerlag.
name: checkpoint
on: [push, pull_request]

jobs:
  speed:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ./third_party/layerlag pytest
      - run: pytest --layerlag test_checkpoint.py
      - if: failure()
        run: layerlag diagnose model.onnx --input inputs.npz --html layerlag.html
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: layerlag
          path: layerlag.html

# What the evaluation needs beyond Debian's packages. `make env` installs the exact versions in
# locks/ into build/env; after a change here or in pyproject.toml, run `make lock`.
name: dynopt
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - mysql-server=9.6
  - mysql-client=9.6
  - nodejs=26
  - pip:
      - -e .[study,dev]

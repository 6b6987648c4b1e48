# The manual as a site, which `make docs` builds. It loads nothing from other hosts.
site_name: Shardkeep
site_dir: target/docs/site
use_directory_urls: false
hooks: [docs/site/hooks.py]
extra_css: [docs/site/style.css]

# Each of these fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  icon: {logo: material/content-save-check}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Use dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Use light colours}

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as GitHub's.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      # Also split at dots and underscores, so that `save_async` finds `shardkeep.save_async`.
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          # The source is only read, so the engine need not be built.
          paths: [python]
          options:
            allow_inspection: false
            docstring_section_style: list
            docstring_options: {returns_named_value: false, returns_multiple_items: false}
            extensions: [docs/site/exports.py]
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Guides:
      - docs/first-checkpoint.md
      - docs/training.md
      - docs/libraries.md
      - docs/resharding.md
      - docs/hugging-face.md
      - docs/averaging.md
      - docs/evaluators.md
      - docs/live-weights.md
      - docs/divergence.md
      - docs/multihost.md
      - docs/local-steps.md
      - docs/clusters.md
      - docs/buckets.md
      - docs/moving.md
      - docs/orbax.md
      - docs/errors.md
  - Tools:
      - docs/command.md
      - docs/other-formats.md
      - docs/serialization.md
      - docs/sharding.md
      - docs/inspect.md
      - docs/tiers.md
      - docs/benchmarking.md
  - Reference:
      - docs/usage.md
      - docs/checkpointer.md
      - docs/mappings.md
      - docs/computed.md
      - docs/accelerators.md
      - docs/object-stores.md
      - docs/format.md
      - docs/versions.md
      - docs/performance.md
      - CHANGELOG.md
  - API:
      - docs/api/shardkeep.md
      - docs/api/training.md
      - docs/api/live.md
      - docs/api/orbax.md
      - docs/api/multihost.md
      - docs/api/sharding.md
      - docs/api/inspect.md
      - docs/api/serialization.md
      - docs/api/tiers.md
      - docs/api/bench.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md

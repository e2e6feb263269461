rules:
  - name: migrate-jasper
    model: "jasper*"
    layout: jasper:v1
    to: v2
    alias: candidate

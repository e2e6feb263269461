rules:
  - name: newest
    model: lm
    plugins: [lm.yaml]
    to: v3

# The history of the network in lm.py. Add a layout here whenever its code changes what a checkpoint looks like.
family: lm
layouts:
  - name: v1
    has: [blocks.<i>.q.weight]

  - name: v2  # q, k and v are one layer
    has: [blocks.<i>.qkv.weight]
    steps:
      - step: remap
        with:
          rules:
            - from:
                blocks.<i>.q.<p>: q ...
                blocks.<i>.k.<p>: k ...
                blocks.<i>.v.<p>: v ...
              to:
                blocks.<i>.qkv.<p>: (q+k+v) ...
              sizes: {q: 8, k: 8}

  - name: v3  # the same keys, with each head's q, k and v side by side
    has: [blocks.<i>.qkv.weight]
    steps:
      - step: remap
        with:
          rules:
            - from:
                blocks.<i>.qkv.<p>: (part head d) ...
              to:
                blocks.<i>.qkv.<p>: (head part d) ...
              sizes: {part: 3, head: 2}

format: 1
steps:
  - step: cast
    with: {dtype: float16}
require: non_finite==0

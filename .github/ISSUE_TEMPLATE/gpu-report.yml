name: GPU report
description: What gridlstm did on your GPU. A report in which all passed is as useful as a failure.
title: "GPU report: "
body:
  - type: input
    id: gpu
    attributes:
      label: GPU
      placeholder: H100 80GB HBM3
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `gridlstm doctor`
      render: text
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: The report of `make gpu-check`
      description: >-
        It takes nine minutes at most. Drag `build/gpu-check/report.md` here; it names your GPU, driver and
        versions. Without a checkout, the plot from `examples/gpu.ipynb` will do.
  - type: textarea
    id: notes
    attributes:
      label: Anything unusual about the machine
      description: Such as a container, MIG, exclusive-process mode, or a GPU that others were using.

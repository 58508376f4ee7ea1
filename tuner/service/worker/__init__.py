"""Workers: one for each device, which take jobs from the queue or from a local `tune --gpus`."""

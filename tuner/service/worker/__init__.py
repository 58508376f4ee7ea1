"""Workers: one for each device. They take their jobs from the queue, or from a local `tune --gpus`."""

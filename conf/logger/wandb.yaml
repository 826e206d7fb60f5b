kind: wandb
project: null  # WANDB_PROJECT, or w2s
entity: null  # WANDB_ENTITY, or your default team
group: null  # WANDB_RUN_GROUP, or the sweep's name
name: null  # WANDB_NAME, or the job's command-line settings
tags: []  # WANDB_TAGS
rows: 1000  # at most this many of the rows on which student and teacher disagree
upload_inputs: false  # add those rows' texts or images, and their ids
upload_student: false  # add student.safetensors, as an artifact

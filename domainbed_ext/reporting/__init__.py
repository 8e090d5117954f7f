"""From records, through model selection, to tables and figures. Nothing here imports torch."""

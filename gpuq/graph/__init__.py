"""The one model graph: its operators, its passes, and the module that runs it."""

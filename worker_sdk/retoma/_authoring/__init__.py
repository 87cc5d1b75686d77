"""What users write their workflows and activities with, a module for each thing."""

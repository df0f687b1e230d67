"""The jobs that users come with: audit, select, trace and report."""

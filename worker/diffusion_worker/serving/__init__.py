"""The supervisor: HTTP, the queue and the report. It never touches a device."""

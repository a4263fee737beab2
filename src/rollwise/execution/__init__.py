"""Running what users and models wrote: functions under a time limit, and programs in a sandbox."""

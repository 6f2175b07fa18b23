//! Finds the first wrong tensor by replaying a trace.

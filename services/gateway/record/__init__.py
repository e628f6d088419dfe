"""The record that operators read: recent requests, events and the last hour of the plots."""

"""The admin routes: pause, clear, update weights, sleep and abort."""

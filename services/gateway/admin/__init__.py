"""Control: the admin routes and their aliases, their guard, and the operations behind them."""

"""penstock-top: tables.py works out what to show, and screen.py shows it."""

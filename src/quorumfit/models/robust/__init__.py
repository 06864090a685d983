"""The rules that decide what is set aside. Each is written once, and knows no family."""

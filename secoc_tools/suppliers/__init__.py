"""Work with an ECU that has a stock AUTOSAR stack: key it, specify it, and stand in for it."""

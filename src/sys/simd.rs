//! Vector instructions for the scanner.

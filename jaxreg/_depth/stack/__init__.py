"""Scanned layers: `scan_layers`, and every way to drive a scan over gates."""

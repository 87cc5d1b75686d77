"""Tests that crash, cut off or overload a part, and check the promises."""

"""Devices behind one small interface. Nothing above this package knows which one it runs on."""

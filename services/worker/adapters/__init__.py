"""LoRA adapters, from PEFT's folder to a slot on the device.

folder ──copies.py──▶ private copy ──peft.py──▶ A and B by module ──packing.py──▶ slots.py
"""

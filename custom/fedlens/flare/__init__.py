"""Thin adapters that run the methods on NVFLARE. Every NVFLARE import is in this folder."""

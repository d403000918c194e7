"""Entry point for tools that expect one; the project is described in pyproject.toml."""

from setuptools import setup

setup()

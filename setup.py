"""Hands the metadata in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]
extras = ("jpeg", "timm", "heic", "dev", "docs")

setup(
    version=settings["version"],
    description=settings["description"],
    license=settings["license"],
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in extras},
    packages=find_packages(include=["fastbatch*"]),
    package_data={"fastbatch": ["py.typed"]},
)

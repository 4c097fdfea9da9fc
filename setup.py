from pathlib import Path

from setuptools import find_packages, setup

PACKAGES = ["caption_cli", "trainers", "dataset_scripts", "model_cards", "modeling_captioning", "caption_metrics"]

setup(
    name="captioner",
    version="0.1.0",
    description="Train image and video captioners from few captions, and score them without Java.",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=[pattern for name in PACKAGES for pattern in (name, f"{name}.*")]),
    package_data={
        "caption_cli": ["recipes/*.yaml", "reports/page.html"],
        "dataset_scripts.supertags": ["bundled/*"],
        "model_cards": ["*/*.md", "bundled/*"],
    },
    install_requires=[
        "accelerate>=1.16,<2",
        "av>=18",
        "chardet>=7",
        "datasets>=5.2,<6",
        "evaluate>=0.4.6,<1",
        "filelock>=3.12",
        "huggingface-hub>=2.8,<3",
        "jinja2>=3.1",
        "matplotlib>=3.9",
        "numpy>=2",
        "pillow>=11",
        "py3langid>=0.4",
        "pyarrow>=21",
        "python-calamine>=0.11",
        "pyyaml>=6",
        "regex>=2024.4",
        "safetensors>=0.8",
        "tokenizers>=0.23",
        "torch>=2.13,<3",
        "tqdm>=4.66",
        "transformers>=5.27,<6",
        "xxhash>=3.4",
    ],
    extras_require={
        "lora": ["peft>=0.22"],
        "meteor": ["pycocoevalcap==1.2"],
        "dev": [
            "build",
            "hypothesis",
            "mypy",
            "openpyxl",
            "peft>=0.22",
            "pycocoevalcap==1.2",
            "pytest",
            "ruff",
            "selenium",
            "tensorboard",
            "types-PyYAML",
        ],
    },
    entry_points={"console_scripts": ["captioner = caption_cli.main:main"]},
)

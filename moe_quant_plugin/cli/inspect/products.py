"""GPUs by the names that they are sold under. The option parser imports this, so it must not need torch."""

import re
from typing import NamedTuple


class Product(NamedTuple):
    name: str
    arch: int
    advertised_gb: int
    mib: int  # as nvidia-smi shows it, with ECC as the card is shipped


PRODUCTS = (
    Product("T4", arch=75, advertised_gb=16, mib=15360),
    Product("RTX 2080 Ti", arch=75, advertised_gb=11, mib=11264),
    Product("A30", arch=80, advertised_gb=24, mib=24576),
    Product("A100-40G", arch=80, advertised_gb=40, mib=40960),
    Product("A100-80G", arch=80, advertised_gb=80, mib=81920),
    Product("A10", arch=86, advertised_gb=24, mib=23028),
    Product("A10G", arch=86, advertised_gb=24, mib=23028),
    Product("A40", arch=86, advertised_gb=48, mib=46068),
    Product("RTX 3090", arch=86, advertised_gb=24, mib=24576),
    Product("RTX A6000", arch=86, advertised_gb=48, mib=49140),
    Product("L4", arch=89, advertised_gb=24, mib=23034),
    Product("L20", arch=89, advertised_gb=48, mib=46068),
    Product("L40", arch=89, advertised_gb=48, mib=46068),
    Product("L40S", arch=89, advertised_gb=48, mib=46068),
    Product("RTX 4090", arch=89, advertised_gb=24, mib=24564),
    Product("RTX 6000 Ada", arch=89, advertised_gb=48, mib=49140),
    Product("H20", arch=90, advertised_gb=96, mib=97871),
    Product("H100", arch=90, advertised_gb=80, mib=81559),
    Product("H100 NVL", arch=90, advertised_gb=94, mib=95830),
    Product("H800", arch=90, advertised_gb=80, mib=81559),
    Product("H200", arch=90, advertised_gb=141, mib=143771),
    Product("B200", arch=100, advertised_gb=180, mib=183359),
    Product("B300", arch=103, advertised_gb=288, mib=275040),
    Product("RTX 5090", arch=120, advertised_gb=32, mib=32607),
    Product("RTX PRO 6000", arch=120, advertised_gb=96, mib=97887),
)

# Brands, sockets and separators, none of which changes the compute capability or the memory.
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|sxm[2-5]?|pcie|hbm[23]e?|[\s_-]")


def _key(name: str) -> str:
    return re.sub(r"gi?b$", "g", _NOISE.sub("", name.lower()))


def find_product(name: str) -> Product:
    """Takes "rtx-4090" and "4090" alike, and nvidia-smi's "NVIDIA A100-SXM4-80GB"."""
    for product in PRODUCTS:
        if _key(name) in (_key(product.name), _key(f"{product.name} {product.advertised_gb}G")):
            return product
    raise ValueError(
        f"{name!r} is not a known card. Choose among {', '.join(product.name for product in PRODUCTS)}; "
        "or describe yours, as in --arch sm86 --memory 12GiB"
    )


TIMED = (find_product("H200"), find_product("H100"))  # the cards of docs/performance.md, the main one first

"""Tells a mistyped region from one that is merely new, without loading the SDK."""

import re
from difflib import get_close_matches

from gpufleet.support.values import did_you_mean

# Region names without their number.
_PLACES = """
    af-casablanca af-johannesburg af-nairobi ap-batam ap-chiyoda ap-chuncheon ap-dcc-canberra
    ap-dcc-gazipur ap-delhi ap-hyderabad ap-ibaraki ap-kulai ap-melbourne ap-mumbai ap-osaka ap-seoul
    ap-singapore ap-suwon ap-sydney ap-tokyo ca-montreal ca-toronto eu-amsterdam eu-budapest eu-crissier
    eu-dcc-dublin eu-dcc-milan eu-dcc-rating eu-dcc-zurich eu-frankfurt eu-jovanovac eu-madrid
    eu-marseille eu-milan eu-paris eu-stockholm eu-turin eu-zurich il-jerusalem me-abudhabi me-alain
    me-alrayyan me-dcc-doha me-dcc-muscat me-dubai me-ibri me-jeddah me-riyadh mx-monterrey mx-queretaro
    sa-bogota sa-riodejaneiro sa-santiago sa-saopaulo sa-valparaiso sa-vinhedo uk-cardiff uk-gov-cardiff
    uk-gov-london uk-london us-ashburn us-chicago us-gov-ashburn us-gov-chicago us-gov-phoenix
    us-langley us-luke us-newark us-phoenix us-saltlake us-sanjose us-somerset us-thames
"""
_FIRST_REGIONS = [f"{place}-1" for place in _PLACES.split()]
_SHORT_NAMES = {"iad": "us-ashburn", "phx": "us-phoenix", "fra": "eu-frankfurt", "lhr": "uk-london"}
_REGION = re.compile(r"([a-z]{2}(?:-[a-z]{2,30}){1,3})-\d{1,2}")
_AVAILABILITY_DOMAIN = re.compile(r"(?:\w+:)?([a-z0-9-]+?)(-\d)?-ad-\d")
# Other clouds name regions by the compass, and OCI by the city.
_COMPASS = re.compile(r"-(north|south)?(east|west|central)?-\d")


def checked_region(name: str) -> str:
    region = name.lower()
    if domain := _AVAILABILITY_DOMAIN.fullmatch(region):
        meant = _SHORT_NAMES.get(domain[1], domain[1]) + (domain[2] or "-1")
        raise ValueError(f"{name!r} is an availability domain, not a region; did you mean {meant!r}?")
    if (parts := _REGION.fullmatch(region)) and not _COMPASS.search(region):
        first = f"{parts[1]}-1"
        if first in _FIRST_REGIONS or not get_close_matches(first, _FIRST_REGIONS, cutoff=0.87):
            return region
    hint = did_you_mean(_SHORT_NAMES.get(region, region), _FIRST_REGIONS)
    raise ValueError(f"{name!r} is not an OCI region; {hint}")

"""The data in an HTML report."""

import base64
import gzip
import json
import re


def data_in(path):
    packed = re.search(r'id="data"[^>]*>([^<]*)<', path.read_text())[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))

"""Nobody else gets in: through a folder made first, a port, or the files that come home."""

import base64
import gzip
import re


def test_a_secret_under_env_is_not_in_the_report(project):
    cluster = project.local(0, env={"DB_PASSWORD": "first-sesame"})
    file = {"command": "echo $DB_PASSWORD $API_KEY; false", "env": {"API_KEY": "second-sesame"}}
    sweep = cluster.submit(file)
    sweep.wait()
    packed = re.search(r'id="data"[^>]*>([^<]*)<', sweep.report().read_text())[1]
    data = gzip.decompress(base64.b64decode(packed)).decode()
    assert ("export API_KEY=***" in data, "sesame" in data) == (True, False)

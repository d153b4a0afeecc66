"""What is asked of each stored result, to see that it still answers alike."""

from fedlens.data import demo
from fedlens.data.site_images import demo_images
from fedlens.federation.site import DemoShare


def answers(result):
    job = result.summary["job"]
    if job == "ears_xtsk":
        top = result.recommend({"gender": "F", "age": 31, "location": "urban"}, ["synthetic-1"], k=3)
        return [top["prediction"].tolist(), top["contribution:genres"].tolist()]
    share = DemoShare(job, 0, 1)
    rows = demo_images(share)[0][:1] if job == "fedshap_gan" else demo.demo_share(share)[:1]
    return [result.predict(rows).tolist(), result.explain(rows).values.ravel().round(6).tolist()]

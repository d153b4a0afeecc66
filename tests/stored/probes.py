"""What is asked of each stored result, to see that it still answers alike."""

from fedlens.federation.site import DemoShare
from fedlens.simulation import demo
from fedlens.simulation.demo import demo_images


def answers(result):
    job = result.summary["job"]
    if job == "ears_xtsk":
        top = result.recommend({"gender": "F", "age": 31, "location": "urban"}, ["synthetic-1"], k=3)
        return [top["prediction"].tolist(), top["contribution:genres"].tolist()]
    table = demo.card_table if job == "fraud_fedavg" else demo.cancer_table
    rows = demo_images(DemoShare(0, 1))[0][:1] if job == "fedshap_gan" else table()[:1]
    return [result.predict(rows).tolist(), result.explain(rows).values.ravel().round(6).tolist()]

import pytest

from tests.families.sensenova import oracle


@pytest.fixture(scope="package")
def pipeline():
    return oracle.build_pipeline()


@pytest.fixture(scope="package")
def model_directory(pipeline, tmp_path_factory):
    return oracle.save_shards(pipeline.dit.state_dict(), tmp_path_factory.mktemp("sensenova") / "U1.5")

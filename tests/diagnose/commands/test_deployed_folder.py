from layerlag.diagnose import clean, scan

from support.deployed_files import faulty, ncnn_chain
from support.extras import require


def test_the_folder_of_a_pair_is_cleaned_into_a_folder_with_the_same_names(tmp_path):
    require("ncnn")
    (folder := tmp_path / "model").mkdir()
    ncnn_chain(folder, faulty(1e-39))
    (folder / "labels.txt").write_text("cat")
    clean(folder, out := tmp_path / "clean")
    assert sorted(path.name for path in out.iterdir()) == ["labels.txt", "net.bin", "net.param"]
    assert not any(tensor.subnormal for tensor in scan(out).files[0].tensors)
    assert clean(folder, tmp_path / "one.param").companions == [str(tmp_path / "one.bin")]

"""Tiny GGUF files: mere names, or models with more metadata or in parts."""

from contextlib import closing

from gguf import GGUFReader, GGUFValueType, GGUFWriter


def write_ggufs(folder, *names):
    """Files that only start as a GGUF does."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"GGUF" + name.encode())
    return [folder / name for name in names]


def rewrite(source, path, extra=None, tensors_per_part=0):
    """Gives the parts that it wrote."""
    reader = GGUFReader(source)
    with closing(GGUFWriter(path, "llama", split_max_tensors=tensors_per_part)) as writer:
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(key, field.contents(), *field.types[:2])
        for key, value in (extra or {}).items():
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, tensor.data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        return writer.format_shard_names(path)

"""An index on disk: a flat folder of data files that never change, and a manifest that names them.

A write adds its data files and then replaces the manifest, which commits it. Whatever the manifest does not name is
left from an earlier or a killed write, and the writer, who holds the folder's lock, clears it.
"""

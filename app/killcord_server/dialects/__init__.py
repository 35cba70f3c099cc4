"""Each API as a pure translation: JSON -> requests, events -> JSON. No I/O, trio or clock."""

# No `code` trigger: it goes by the scripts' dates, while the fingerprints go by their content.
rerun-triggers: [mtime, params, input]
# A result that was only touched or copied is known by its checksum.
max-checksum-file-size: 1GB
rerun-incomplete: true
keep-going: true

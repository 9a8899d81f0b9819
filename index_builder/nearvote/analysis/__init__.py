"""Looking at labelled data as a whole: tuning settings by validation, and auditing labels and duplicates."""

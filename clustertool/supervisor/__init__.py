"""The one background process of a cluster: it observes, decides, records and acts."""

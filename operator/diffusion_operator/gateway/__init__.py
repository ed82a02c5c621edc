"""The gateway: one endpoint for all exposed DiffusionDeployments, with one queue for each.

    program, app             start the process, and connect its parts
    directory                turns the watched resources and pods into models and workers
    routes, job_routes       the HTTP API
    intake, upload, fields   keep a request's body, and find the model that it names
    keys                     asks a resource's own pods whether a client's key is good
    proxy, upstream          send a request to a worker, and its reply to the client
    model, worker            a model's queue, and what is known of each worker
    demand                   tells the operator's autoscaler of the requests

It keeps nothing that it could not learn again, so any number of gateways may run side by side.
"""

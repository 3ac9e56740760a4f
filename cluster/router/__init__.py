"""The router: it owns each request, from its prompt to its last token.

A request has four names. Each contains one or more of the next:

    ParentRequest   one call of a client's                          frontend/parent_request.py
    ChildRequest    one choice for one prompt                       policy/request.py
    Attempt         one try, until it ends, fails over or is moved  policy/request.py
    EngineRequest   what one replica runs: prefill, decode or both  core/protocol/request.py

Imports run api -> frontend -> policy, and dispatch -> policy. `process.py` gives the frontend a `Backend`
for each deployment, which is dispatch's `Dispatcher`.
"""

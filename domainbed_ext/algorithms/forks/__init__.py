"""The parts with which `from_domainbed` adapts the algorithms of DomainBed and of its forks."""

"""Creates the tables, and the tenants that are named on the command line."""

import sys

import django
from django.core.management import call_command
from django_tenants.utils import get_tenant_model

django.setup()
call_command("migrate_schemas", shared=True, run_syncdb=True, verbosity=0)
for name in sys.argv[1:]:
    get_tenant_model()(schema_name=name).save(verbosity=0)
